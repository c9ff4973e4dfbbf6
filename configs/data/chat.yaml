# Your own conversations: data.path=FILE as JSONL messages; the assistant's tokens are scored
name: chat
path: null
field: messages
window: 1024
windows: 8
score_from: null
keep: start  # or end: the part of a conversation that is longer than the window
