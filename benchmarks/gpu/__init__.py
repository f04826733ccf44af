"""The stages and jobs of `gpu_report`, with a module of benchmark cases for each kernel."""
