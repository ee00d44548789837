"""Expert stores. Each supplies experts' weights as plain bytes, and knows no device."""
