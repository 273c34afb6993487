"""What Muon needs beside the elementwise kernels: finding the matrices, and making them whole."""
