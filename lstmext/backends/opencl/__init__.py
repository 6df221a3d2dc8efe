"""The OpenCL back end. Its modules import PyOpenCL, so nothing imports them until it is asked for."""
