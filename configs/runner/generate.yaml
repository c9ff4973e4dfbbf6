# Greedy text through the live cache, beside the unquantized model's
runner: generate
generate:
  new_tokens: 64
  prompts: null        # a list of texts, in place of the data
  texts: null          # how many of the data's windows become prompts; by default all
  chat_template: null  # true or false; by default wherever the model has one
  instruction: Summarize this text.  # follows a window of text inside a chat template
