"""From PaddleSpeech, `parallel_wavegan` and the original HiFi-GAN to pwgan."""
