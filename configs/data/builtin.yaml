name: builtin
score_from: null
window: 192
windows: 1
