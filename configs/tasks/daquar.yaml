TASKS:
  daquar:
    TYPE: vqa
    DATA: daquar/train.json
    TEST_DATA: daquar/test.json
    MEDIA: daquar/images
    MAX_ANSWERS: 200
