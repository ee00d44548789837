"""From logits to tokens, and from tokens to the chunks of a reply."""
