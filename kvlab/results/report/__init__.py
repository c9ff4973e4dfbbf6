"""Results as people read them: in a terminal, as HTML and LaTeX, and in plots."""
