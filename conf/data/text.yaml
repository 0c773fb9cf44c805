# @package _global_
data:
  name: text
  _target_: stability_gap.data.text.text_files
  files: ???
  length: null
# Each example is a row of many tokens.
scenario:
  batch_size: 8
eval:
  samples: 32
