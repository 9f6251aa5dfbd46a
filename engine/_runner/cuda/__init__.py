"""How steps run on a GPU. It also runs on CPU tensors, as Triton's interpreter needs."""
