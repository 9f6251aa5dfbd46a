"""`foveal convert`: PDFs, TIFFs and pictures to Markdown, without a server."""
