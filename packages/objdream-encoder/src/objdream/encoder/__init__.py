"""The spatio-temporal object encoder (Sec. 3.2) and its pretraining, which is stage 1 (Sec. 3.4).

`model` holds the trained layers, `frozen` holds the pretrained models around them, and `perception` joins the two for
a policy to use. `training` defines stage 1, which takes its batches from `samples` and its loss terms from `losses`.
"""
