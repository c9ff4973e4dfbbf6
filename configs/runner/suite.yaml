# One policy's line on a model's card: KL on prose and code, lookups at two lengths, and a long generation
runner: suite
suite:
  short: 512          # tokens in a short prompt of lookups
  short_contexts: 6   # the most short prompts; the drawing stops once the verdict is settled
  long: 2048          # tokens in a long prompt, or the model's context if that is shorter
  long_contexts: 2
  new_tokens: 256     # the most in the generated text
  limit: 0.05         # the drop in lookups found that the verdict allows
  search_bits: null   # with policy=none: measure the policy that a search for this budget finds
