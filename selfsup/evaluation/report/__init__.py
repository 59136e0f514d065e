"""The HTML report that shows whether pretraining helped."""
