{
  global: SluiceCudaPluginV2;
  local: *;
};
