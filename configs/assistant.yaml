# From text to an assistant. Give run.dir, data.inputs, stages.sft.data.inputs and
# stages.dpo.data.inputs, and eval.files to score each stage.
extends: tiny
stages:
  sft: {}
  dpo: {}
