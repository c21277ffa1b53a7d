"""PDFs and TIFFs, whose pages become pictures in processes that may crash or hang without harm."""
