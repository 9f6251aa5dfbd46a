"""The general family: any vision model that `transformers` has, and that has no file of ours."""
