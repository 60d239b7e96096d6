"""What all methods need of PyTorch and the machine: back ends, the native build, and checks of inputs."""
