"""Places that experts come from. Each gives plain bytes, and knows no device."""
