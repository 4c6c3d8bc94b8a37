"""Renders the results of `analysis` as plots, tables, HTML and LaTeX. Nothing here imports torch."""
