"""The `layershift` command line. Nothing else in the package imports it."""
