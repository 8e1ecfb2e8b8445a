import keras
import numpy as np

convolutions = [keras.layers.Conv2D(width, 3, padding="same", activation="relu") for width in (128, 128, 64, 1)]
model = keras.Sequential([keras.Input([240, 240, 1]), *convolutions])
images = np.zeros([240, 240, 240, 1], "float32")
model.compile(optimizer=keras.optimizers.Adam(3e-4), loss="mse")
model.fit(images, images, batch_size=120, verbose=0)
