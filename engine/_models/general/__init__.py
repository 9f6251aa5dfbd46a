"""The general family, which serves any vision model of `transformers` that has no file of ours."""
