message(FATAL_ERROR "This is where flash-attention would be cloned.")
