"""A few photos per class to a classifier: python classifier.py PHOTOS NEW_IMAGES"""

import sys

import fslcli

classifier = fslcli.adapt(support=sys.argv[1], output="classifier.h5")
for prediction in fslcli.predict(classifier, sys.argv[2]):
    print(prediction.path, prediction.error or f"{prediction.label} {prediction.probability:.0%}")
fslcli.export(classifier, "classifier.onnx")
