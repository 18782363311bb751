# Learns from the validation file, which is a tenth of the size of the training file.
TASKS:
  wikitext2:
    TYPE: masked_words
    DATA: wikitext2/wiki.valid.tokens
    TEST_DATA: wikitext2/wiki.test.part.tokens
    MAX_LENGTH: 48
