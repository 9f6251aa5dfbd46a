"""How steps run on a GPU. All of it also runs on CPU tensors, which is how CI tests it."""
