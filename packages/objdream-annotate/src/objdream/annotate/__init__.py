"""Offline annotation (Appendix A): phrases, boxes, masks, geometry and visibility."""
