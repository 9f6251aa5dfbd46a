"""The jobs that the PDF worker process does with a file. Only that process imports these modules.

PDFium draws the pages. pikepdf reads the objects that PDFium has no interface to, and rewrites a
page that PDFium would draw wrongly. `jobs` has the entry points.
"""
