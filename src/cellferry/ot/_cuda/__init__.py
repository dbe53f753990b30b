"""The kernel on an NVIDIA GPU. Its modules import torch and Triton, so nothing imports them until asked."""
