"""The custom ops: allocation, `torch.ops.fastexit`, fake kernels and autograd."""
