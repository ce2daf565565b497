"""What makes `fit`, callbacks and Keras's files see the tables, and the whole job."""
