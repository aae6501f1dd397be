# As tiny, with eight experts in each layer. A token uses two, for the same arithmetic.
extends: tiny
model:
  experts: 8
