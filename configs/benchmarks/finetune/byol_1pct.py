# BYOL's semi-supervised protocol. The paper's split_file is SimCLR's 1percent.txt.
_base_ = ['byol.py']

labels = '1%'
