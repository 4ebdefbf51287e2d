"""Arrays on a GPU, through CUDA's driver alone: this works in a build without CUDA too."""
