"""From logits to a reply."""
