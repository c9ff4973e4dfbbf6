# Whether the model still answers right: RULER's tasks or your own, beside the unquantized model
runner: tasks
tasks:
  names: [niah_single_2, niah_multikey_2, key_value]  # see docs/reference/tasks.md; or FILE.py:Class
  lengths: null        # a list, in tokens; by default 1024, or the model's context if that is shorter
  samples: null        # contexts for each task and length; by default 8, or all of a file's. auto: until the verdict is settled
  max_contexts: 2000   # the most that samples=auto draws in all
  questions: 8         # the most on one context
  seed: 0
  new_tokens: null     # the most in a reply; by default what the unquantized model needs, up to 4096
  chat_template: null  # true or false; by default wherever the model has one
  batch_size: 8        # replies that are generated together
  limit: 0.02          # the drop in score that the verdict allows
  path: null           # your own questions (JSONL, JSON, CSV, TSV or parquet) or conversations, in place of names
  field: null          # the key of a conversation's messages; by default messages
  fields: null         # the fields of a question's context, question, choices and answer, as {context:passage}
  too_long: refuse     # or skip: for a prompt of the file that passes the model's context
  score: contains      # or exact, substring, f1, last_number, choice or FILE.py:function: the rule for your own answers
