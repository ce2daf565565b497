"""Programs that time PyTorch, FBGEMM and TorchRec. They run in an environment without TensorFlow."""
