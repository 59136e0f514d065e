# BYOL's semi-supervised protocol. Its split_file is SimCLR's 1percent.txt.
_base_ = ['byol.py']

labels = '1%'
