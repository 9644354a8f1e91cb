import numpy as np

import circlepass

model = circlepass.load("classifier.tflite")
head = model.value("product").producer
try:
    with model.edit() as edit:
        edit.replace(head.inputs[1], np.ones((10, 8)))  # ten classes, and a bias for four
except circlepass.EditError as error:
    print(error)
