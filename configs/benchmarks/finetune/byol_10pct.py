# BYOL's semi-supervised protocol. The paper's split_file is SimCLR's 10percent.txt.
_base_ = ['byol.py']

labels = '10%'
