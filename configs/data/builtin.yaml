# Python's language reference, which comes with Python: no download
name: builtin
window: 1024
windows: 4
score_from: null
