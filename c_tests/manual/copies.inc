// Uploads one rank's share of the columns of a row-major matrix, and packs them on the GPU.
void upload_columns(pinned_copier_t *copier, float *device, const float *matrix, size_t rows, size_t columns,
                    size_t rank, size_t ranks, cudaStream_t stream) {
  const size_t share = columns / ranks, width = share * sizeof(float);
  TRY(pinned_copy_2d(copier, device, width, matrix + rank * share, columns * sizeof(float), width, rows, stream));
}
