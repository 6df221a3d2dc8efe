"""Live PyTorch modules. The modules in here need PyTorch; its files are the business of `formats`."""
