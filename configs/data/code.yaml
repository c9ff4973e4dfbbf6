# Source code from Python's library: no download
name: code
window: 1024
windows: 4
score_from: null
