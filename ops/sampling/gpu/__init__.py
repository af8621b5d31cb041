"""The sampling kernels in Triton. Importing any module in here needs Triton."""
