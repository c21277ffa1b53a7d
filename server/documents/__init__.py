"""PDFs, TIFFs and videos, which become pictures in processes that may crash or hang without harm."""
