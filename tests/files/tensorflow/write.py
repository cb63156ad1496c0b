"""Writes the TFRecord files beside it with real TensorFlow: python tests/files/tensorflow/write.py"""

from pathlib import Path

RAW = [b"hi", b"", bytes(range(256)), b"\n" * 3, b"x" * 5000]
FEATURES = [
    {
        "ids": [number, -1, 2**63 - 1, -(2**63)],
        "score": [number / 4, float("inf"), -0.0],
        "text": [f"número {number}".encode(), b"", b"\xff\x00"],
        "größe": list(range(number + 1)),
    }
    for number in range(6)
]


def main():
    import tensorflow as tf

    def feature(values):
        if isinstance(values[0], bytes):
            return tf.train.Feature(bytes_list=tf.train.BytesList(value=values))
        if isinstance(values[0], float):
            return tf.train.Feature(float_list=tf.train.FloatList(value=values))
        return tf.train.Feature(int64_list=tf.train.Int64List(value=values))

    def example(features):
        return tf.train.Example(features=tf.train.Features(feature=features)).SerializeToString(deterministic=True)

    examples = [example({name: feature(values) for name, values in each.items()}) for each in FEATURES]
    empties = {"floats": tf.train.Feature(float_list=tf.train.FloatList()), "nothing": tf.train.Feature()}
    steps = tf.train.FeatureLists(feature_list={"steps": tf.train.FeatureList(feature=[feature([1])])})
    oddities = [example({}), example(empties), tf.train.SequenceExample(feature_lists=steps).SerializeToString()]
    for name, records, compression in [
        ("raw.tfrecord", RAW, ""),
        ("examples.tfrecord", examples, ""),
        ("examples-gzip.tfrecord", examples, "GZIP"),
        ("examples-zlib.tfrecord", examples, "ZLIB"),
        ("oddities.tfrecord", oddities, ""),
    ]:
        with tf.io.TFRecordWriter(str(Path(__file__).with_name(name)), compression) as writer:
            for record in records:
                writer.write(record)


if __name__ == "__main__":
    main()
