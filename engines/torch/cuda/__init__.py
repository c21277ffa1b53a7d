"""The torch engine on a GPU. All of it but `device.py` also runs on a CPU, under Triton's interpreter."""
