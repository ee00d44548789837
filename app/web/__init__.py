"""Routes. They never see a tensor."""
