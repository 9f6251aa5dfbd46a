"""From logits to tokens and text. The scheduler thread; grammars compile in a pool."""
