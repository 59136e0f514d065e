"""Trained models: predicting with them, storing them, and exporting them."""

from selfsup.prediction.base import Predictor
from selfsup.prediction.classifier import ImageClassifier
from selfsup.prediction.dense import DensePredictor

__all__ = ['DensePredictor', 'ImageClassifier', 'Predictor']
