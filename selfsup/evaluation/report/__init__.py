"""The page that says whether pretraining helped."""
